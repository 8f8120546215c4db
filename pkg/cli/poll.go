package cli

import (
	"context"
	"fmt"
	"io"
	"time"
)

// Poll calls check until it fails, or has nothing pending. It prints what is
// pending whenever that changes. It slows down as the wait grows and when a
// check is slow, which keeps it cheap on a large cluster.
func Poll(ctx context.Context, out io.Writer, check func(context.Context) (pending string, err error)) error {
	var shown string
	for pause := 50 * time.Millisecond; ; pause = min(pause*5/4, time.Second) {
		start := time.Now()
		pending, err := check(ctx)
		if err != nil || pending == "" {
			return err
		}
		if pending != shown {
			fmt.Fprintln(out, pending)
			shown = pending
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(max(pause, 2*time.Since(start))):
		}
	}
}
