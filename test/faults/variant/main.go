// Command variant builds an agent whose BPF program and table layout differ
// from the checkout's, as another release's might: neither program can read the
// other's tables. It patches both sides in an overlay, so the sources stay as they are.
package main

import (
	"bytes"
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"picket.dev/picket/test/lab/tools"
)

const (
	object = "pkg/agent/datapath/picket_bpfel.o"
	source = "pkg/agent/table/hash.go"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: variant OUTPUT")
	}
	if err := build(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func build(output string) error {
	checkout, err := tools.Checkout()
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "picket-variant-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	replace := map[string]string{}
	for name, patch := range map[string]func([]byte) error{object: patchObject, source: patchSource} {
		original, patched := filepath.Join(checkout, name), filepath.Join(scratch, filepath.Base(name))
		data, err := os.ReadFile(original)
		if err != nil {
			return err
		}
		if err := patch(data); err != nil {
			return fmt.Errorf("%s no longer fits the patch: %w", name, err)
		}
		if err := os.WriteFile(patched, data, 0o644); err != nil {
			return err
		}
		replace[original] = patched
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		return err
	}
	path := filepath.Join(scratch, "overlay.json")
	if err := os.WriteFile(path, overlay, 0o644); err != nil {
		return err
	}
	cmd := exec.Command("go", "build", "-overlay", path, "-o", output, "picket.dev/picket/cmd/agent")
	cmd.Stderr = os.Stderr
	return cmd.Run()
}

// The variant hashes with another constant, and has four words in a slot, not three.
func patchSource(data []byte) error {
	if err := overwrite(data, "0xd6e8feb86659fd93", "0xd6e8feb81234567b"); err != nil {
		return err
	}
	return overwrite(data, "slotWords = 3", "slotWords = 4")
}

func patchObject(data []byte) error {
	// An instruction holds a 64-bit constant in two halves, four bytes apart.
	if err := overwrite(data, "\x93\xfd\x59\x66\x00\x00\x00\x00\xb8\xfe\xe8\xd6", "\x7b\x56\x34\x12"); err != nil {
		return err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return err
	}
	// The programs multiply by 3 only to find a slot.
	const instructionSize, multiply32, multiply64 = 8, 0x24, 0x27
	err = errors.New("no instruction multiplies by 3")
	for _, section := range file.Sections {
		if section.Flags&elf.SHF_EXECINSTR == 0 {
			continue
		}
		for instruction := range slices.Chunk(data[section.Offset:][:section.Size], instructionSize) {
			if (instruction[0] == multiply32 || instruction[0] == multiply64) && string(instruction[4:]) == "\x03\x00\x00\x00" {
				instruction[4], err = 4, nil
			}
		}
	}
	return err
}

// overwrite writes over the start of each occurrence of old.
func overwrite(data []byte, old, with string) error {
	if !bytes.Contains(data, []byte(old)) {
		return fmt.Errorf("%q does not occur", old)
	}
	copy(data, bytes.ReplaceAll(data, []byte(old), []byte(with+old[len(with):])))
	return nil
}
