// Command boot runs a test binary on Debian's 6.12 kernel under QEMU:
//
//	go test -exec bin/picket-boot ./test/kernel
//
// The guest has no disk and no network device, and needs neither root nor KVM.
// Its first process is this same program.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// The guest's serial ports after ttyS0, the kernel's console.
const (
	outputPort = "/dev/ttyS1"
	statusPort = "/dev/ttyS2"
	passed     = "passed"
)

func main() {
	log.SetFlags(0)
	if os.Getpid() == 1 && os.Args[0] == initPath {
		runGuest()
		return
	}
	if len(os.Args) < 2 {
		log.Fatal("usage: picket-boot TEST-BINARY [FLAG...]")
	}
	if err := runHost(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func runHost(test string, flags []string) error {
	for program, debianPackage := range map[string]string{"qemu-system-x86_64": "qemu-system-x86", "cpio": "cpio"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("install the %s package: %w", debianPackage, err)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Minute)
	defer cancel()
	scratch, err := os.MkdirTemp("", "picket-boot-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	kernel, err := fetchKernel(ctx)
	if err != nil {
		return fmt.Errorf("fetch the kernel: %w", err)
	}
	initramfs, err := buildInitramfs(ctx, scratch, kernel, test, flags)
	if err != nil {
		return fmt.Errorf("build the initramfs: %w", err)
	}

	console, status := filepath.Join(scratch, "console"), filepath.Join(scratch, "status")
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none",
		"-accel", "tcg", "-smp", "2", "-m", "2G", "-kernel", kernel["vmlinuz"], "-initrd", initramfs,
		// A guest that is starved of CPU must not take that for a broken timer.
		"-append", "console=ttyS0 quiet panic=-1 oops=panic no_timer_check mitigations=off init_on_alloc=0 cryptomgr.notests",
		"-serial", "file:"+console, "-serial", "stdio", "-serial", "file:"+status)
	qemu.Stdout, qemu.Stderr = os.Stdout, os.Stderr
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := qemu.Run(); err != nil {
		return fmt.Errorf("qemu: %w", err)
	}
	outcome, err := os.ReadFile(status)
	if err != nil || string(outcome) == passed {
		return err
	}
	messages, _ := os.ReadFile(console)
	return fmt.Errorf("the guest failed: %s\nIts console:\n%s", outcome, strings.TrimSpace(string(messages)))
}
