// Package datapath loads Picket's BPF programs, gives them their tables, and
// attaches them. Links are pinned, so verdicts outlive the process.
package datapath

// The objects serve every little-endian architecture.
//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel -tags linux picket bpf/picket.c -- -mcpu=v3 -Wall -Werror -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu
