// RUN: %causal --target=gfx942 > %t
// RUN: %planned %t | layout-opt --pass-pipeline=canonicalize | FileCheck %s --check-prefix=ALL
// RUN: %planned --skip-masked-tiles %t | layout-opt --pass-pipeline=canonicalize | FileCheck %s

// ALL: scf.for %{{.+}} = %c0 to %c16 step

// Rows from r on see keys up to r + 127, which lie in the first (r + 191) / 64 tiles.
// CHECK: %[[REACH:.+]] = arith.addi %{{.+}}, %c191
// CHECK: %[[POSITIVE:.+]] = arith.maxsi %[[REACH]], %c0
// CHECK: %[[TILES:.+]] = arith.divui %[[POSITIVE]], %c64
// CHECK: %[[STOP:.+]] = arith.minsi %[[TILES]], %c16
// CHECK: scf.for %{{.+}} = %c0 to %[[STOP]] step
