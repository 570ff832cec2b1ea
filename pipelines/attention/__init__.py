"""Attention on arrays. `layout_passes.pipelines` exports the calls, and docs/attention.md describes them."""
