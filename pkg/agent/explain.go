package agent

import (
	"context"
	"sync"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/dump"
	"picket.dev/picket/pkg/agent/flows"
)

// DumpSocket is where the agent answers picket-agent dump.
const DumpSocket = StateDir + "/dump.sock"

// explain writes flow records and answers dumps. No verdict depends on either,
// so a failure is only logged.
func (a *Agent) explain(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { flows.FollowRequests(ctx, a.leases, a.options.Namespace, a.datapath.ReportAllowed) })
	tasks.Go(func() {
		if err := dump.Serve(ctx, DumpSocket, a.inspect); err != nil {
			a.logger.Error(err, "Could not serve dumps")
		}
	})
	if err := a.flows.Run(ctx); err != nil {
		a.logger.Error(err, "Stopped writing flow records")
	}
}

// inspect lends the compiler out, to be read.
func (a *Agent) inspect(read func(*compiler.Compiler)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	read(a.compiler)
}
