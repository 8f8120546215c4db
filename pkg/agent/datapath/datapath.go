package datapath

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"
)

// Datapath is one set of loaded programs and their maps. It shares nothing with
// an earlier agent's, so layouts are free to change between versions.
type Datapath struct {
	objects picketObjects
	// imageSpec is the template that every image must follow.
	imageSpec *ebpf.MapSpec
	mapping   []byte
}

// Load loads the programs. They do nothing until they are attached.
func Load() (*Datapath, error) {
	if err := features.HaveProgramType(ebpf.Netfilter); errors.Is(err, ebpf.ErrNotSupported) {
		return nil, fmt.Errorf("the kernel has no BPF netfilter programs (CONFIG_NETFILTER_BPF_LINK, Linux 6.6 or later): %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("loading BPF programs takes CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON: %w", err)
	}
	types := btf.NewCache()
	kernel, err := types.Kernel()
	if err != nil {
		return nil, fmt.Errorf("the kernel has no type information (CONFIG_DEBUG_INFO_BTF): %w", err)
	}
	if _, err := kernel.AnyTypesByName("nf_conn"); err != nil {
		return nil, fmt.Errorf("the kernel has no connection tracking (CONFIG_NF_CONNTRACK): %w", err)
	}
	spec, err := loadPicket()
	if err != nil {
		return nil, err
	}
	d := &Datapath{imageSpec: spec.Maps[picketMapPicketImage].InnerMap.Copy()}
	// With conntrack as a module, nf_conn is in the module's types as well, and
	// only the kernel's own may be cast to.
	options := &ebpf.CollectionOptions{Cache: types, Programs: ebpf.ProgramOptions{KernelTypes: kernel}}
	if err := spec.LoadAndAssign(&d.objects, options); err != nil {
		return nil, fmt.Errorf("loading the BPF programs: %w", err)
	}
	return d, nil
}

// Replace gives the programs a new image. It implements compiler.Memory.
func (d *Datapath) Replace(words int, fill func([]uint64)) error {
	spec := d.imageSpec.Copy()
	spec.Name, spec.MaxEntries = "picket_tables", uint32(words)
	image, err := ebpf.NewMap(spec)
	if err != nil {
		return fmt.Errorf("making tables of %d bytes: %w", 8*words, err)
	}
	// The outer map and the mapping keep the image alive. The kernel frees it
	// once both let go and no packet is reading it.
	defer image.Close()
	mapping, err := unix.Mmap(image.FD(), 0, 8*words, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("mapping the tables: %w", err)
	}
	fill(unsafe.Slice((*uint64)(unsafe.Pointer(&mapping[0])), words))
	if err := d.objects.PicketImage.Put(uint32(0), image); err != nil {
		return errors.Join(fmt.Errorf("switching tables: %w", err), unix.Munmap(mapping))
	}
	d.unmap()
	d.mapping = mapping
	return nil
}

func (d *Datapath) unmap() {
	if d.mapping != nil {
		_ = unix.Munmap(d.mapping) // fails only for memory that Mmap did not return
		d.mapping = nil
	}
}

// Close lets go of the programs. Those that are attached keep running, on the
// tables as they are.
func (d *Datapath) Close() error {
	d.unmap()
	return d.objects.Close()
}

// IPv4Programs lends the programs that an IPv4 packet meets to a caller that
// attaches them itself.
func (d *Datapath) IPv4Programs() (verdict, guard *ebpf.Program) {
	return d.objects.PicketVerdict4, d.objects.PicketGuard
}
