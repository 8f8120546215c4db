// Command fetch-tools fills the lab's tool cache and prints where it is.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"picket.dev/picket/test/lab/tools"
)

func main() {
	log.SetFlags(0)
	if _, err := tools.Ensure(context.Background(), os.Stderr); err != nil {
		log.Fatal(err)
	}
	dir, err := tools.CacheDir()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(dir)
}
