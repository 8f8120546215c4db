// Command release builds what Picket ships, into dist/. Run it through make.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

const distDir = "dist"

// platform is a target of the Go compiler.
type platform struct{ os, arch string }

func (p platform) String() string { return p.os + "_" + p.arch }

func parsePlatforms(list string) ([]platform, error) {
	var platforms []platform
	for name := range strings.FieldsSeq(list) {
		system, arch, ok := strings.Cut(name, "/")
		if !ok {
			return nil, fmt.Errorf("platform %q is not OS/ARCH", name)
		}
		platforms = append(platforms, platform{system, arch})
	}
	if len(platforms) == 0 {
		return nil, errors.New("no platform is named")
	}
	return platforms, nil
}

// release is one version of Picket.
type release struct{ version string }

// compile builds commands, named as under cmd/, and returns the folder that holds them.
// The folder is kept, so that Go can skip linking what has not changed.
func (r release) compile(p platform, commands ...string) (string, error) {
	dir := filepath.Join("bin", p.String())
	args := []string{"build", "-ldflags=-s -X picket.dev/picket/pkg/version.Version=" + r.version, "-o", dir + "/"}
	for _, command := range commands {
		args = append(args, "./cmd/"+command)
	}
	log.Printf("Building %s for %s/%s", strings.Join(commands, ", "), p.os, p.arch)
	cmd := exec.Command("go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+p.os, "GOARCH="+p.arch)
	cmd.Stderr = os.Stderr
	return dir, cmd.Run()
}

func main() {
	log.SetFlags(0)
	version := flag.String("version", "devel", "the version to stamp")
	reference := flag.String("image", "", "the image's name")
	list := flag.String("platforms", "linux/"+runtime.GOARCH, "OS/ARCH pairs, separated by spaces")
	flag.Parse()
	if err := run(release{*version}, flag.Arg(0), *reference, *list); err != nil {
		log.Fatal(err)
	}
}

func run(r release, job, reference, list string) error {
	platforms, err := parsePlatforms(list)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(distDir, 0o755); err != nil {
		return err
	}
	switch job {
	case "image":
		return r.saveImage(reference, platforms)
	case "push":
		return r.pushImage(reference, platforms)
	case "dist":
		return r.writeArchives(platforms)
	}
	return fmt.Errorf("the job is image, push or dist, not %q", job)
}
