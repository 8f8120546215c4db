// Command fetch-tools fills the lab's tool cache and prints where it is. Given
// the argument "helm", it fetches only that, and prints its path. Given
// "octavia", it fetches only that.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"picket.dev/picket/test/lab/tools"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) == 2 && os.Args[1] == "helm" {
		path, err := tools.Helm(context.Background(), os.Stderr)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(path)
		return
	}
	if len(os.Args) == 2 && os.Args[1] == "octavia" {
		if _, err := tools.Octavia(context.Background(), os.Stderr); errors.Is(err, tools.ErrNoOctavia) {
			log.Print("The load balancer's tests will be skipped: ", err)
		} else if err != nil {
			log.Fatal(err)
		}
		return
	}
	if _, err := tools.Ensure(context.Background(), os.Stderr); err != nil {
		log.Fatal(err)
	}
	dir, err := tools.CacheDir()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(dir)
}
