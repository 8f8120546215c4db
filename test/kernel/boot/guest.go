package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab/tools"
)

const (
	initPath      = "/init"
	testPath      = "/test"
	flagsPath     = "/flags"
	guestCheckout = "/picket"
	guestCache    = "/cache"
	moduleSuffix  = ".ko.xz"
)

// modules come after those that they depend on. The guest has no modprobe.
var modules = []string{
	"overlay", "veth", "llc", "stp", "bridge", "br_netfilter",
	"libcrc32c", "nf_defrag_ipv4", "nf_defrag_ipv6", "nf_conntrack", "nfnetlink", "nf_conntrack_netlink",
	"nf_tables", "nft_ct", "nf_flow_table", "nf_flow_table_inet",
	"udp_tunnel", "ip6_udp_tunnel", "sctp", "ip_vs", "ip_vs_rr",
	"crypto_null", "authenc", "xfrm_algo", "xfrm_user", "esp4", "esp6",
}

func modulePath(name string) string { return "/modules/" + name + moduleSuffix }

// runGuest is the guest's first process.
func runGuest() {
	outcome := passed
	if err := runTest(); err != nil {
		outcome = err.Error()
	}
	// Closing a serial port waits for its output to be sent.
	if err := os.WriteFile(statusPort, []byte(outcome), 0); err != nil {
		log.Print(outcome, "\n", err)
	}
	log.Print(unix.Reboot(unix.LINUX_REBOOT_CMD_POWER_OFF))
}

func runTest() error {
	for _, dir := range []string{"/dev", "/proc", "/sys", "/tmp", "/run", "/etc", "/opt", "/var/lib"} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	for _, m := range [][2]string{{"devtmpfs", "/dev"}, {"proc", "/proc"}, {"sysfs", "/sys"}, {"bpf", "/sys/fs/bpf"}} {
		if err := unix.Mount(m[0], m[1], m[0], 0, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m[1], err)
		}
	}
	for _, name := range modules {
		if err := loadModule(name); err != nil {
			return fmt.Errorf("load module %s: %w", name, err)
		}
	}
	test := exec.Command(testPath)
	data, err := os.ReadFile(flagsPath)
	if err != nil {
		return err
	}
	var flags []string
	if err := json.Unmarshal(data, &flags); err != nil {
		return err
	}
	output, err := os.OpenFile(outputPort, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer output.Close()
	// Without CI, a test that lacks something would skip, and the run would pass.
	test.Env = []string{"CI=true", tools.CacheEnv + "=" + guestCache}
	test.Args, test.Dir, test.Stdout, test.Stderr = append(test.Args, flags...), guestCheckout, output, output
	return test.Run()
}

func loadModule(name string) error {
	file, err := os.Open(modulePath(name))
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.FinitModule(int(file.Fd()), "", unix.MODULE_INIT_COMPRESSED_FILE)
}
