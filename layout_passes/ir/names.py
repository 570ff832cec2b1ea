"""The names of the ops that several modules look for."""

from layout_passes.dialect.merged import FLOW_RESHAPE

ATTENTIONS = ATTENTION, ONLINE_ATTENTION = "iree_linalg_ext.attention", "iree_linalg_ext.online_attention"
SCORE_INDEX, GATHER = "iree_linalg_ext.index", "iree_linalg_ext.gather"
MAP_STORE, SCAN = "iree_linalg_ext.map_store", "iree_linalg_ext.scan"
DISPATCHES = REGION, WORKGROUPS = "flow.dispatch.region", "flow.dispatch.workgroups"
SUBSPAN, ASSUME = "hal.interface.binding.subspan", "util.assume.int"
DISPATCH_LOAD = "iree_tensor_ext.dispatch.tensor.load"
DISPATCH_STORE = "iree_tensor_ext.dispatch.tensor.store"
BITCAST = "iree_tensor_ext.bitcast"
TIE_SHAPE = "flow.dispatch.tie_shape"
ORDINAL = "iree_tensor_ext.dispatch.workload.ordinal"
BUFFER_LOAD, BUFFER_STORE = "iree_codegen.load_from_buffer", "iree_codegen.store_to_buffer"
SLICES = (DISPATCH_LOAD, "tensor.extract_slice")
RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape")
FLOW_RENAMINGS = (FLOW_RESHAPE, "flow.tensor.bitcast")
FLOW_VIEWS = (*FLOW_RENAMINGS, "flow.tensor.slice", "flow.tensor.clone")  # IREE may make no copy for these.
ARITHMETIC = ("arith.", "math.")  # Prefixes: of the ops that work alike on scalars and on whole tensors.
