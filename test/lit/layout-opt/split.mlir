// RUN: layout-opt --split-input-file --verify-diagnostics %s | FileCheck %s

// CHECK: @twice
func.func private @twice()

// -----

// expected-note @+1 {{see existing symbol definition here}}
func.func private @clash()
func.func private @clash()
// expected-error-re @above {{redefinition of {{.+}} 'clash'}}

// -----

// CHECK: @twice
func.func private @twice()
