package flows

import (
	"net/netip"
	"time"

	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/table"
)

// A connection is remembered for this long, among this many, at most.
const (
	memorySpan = time.Minute
	memorySize = 4096
)

// repeats finds the events that add nothing. The programs report a connection that
// audit policies would drop whenever it misses their cache, as it does on each CPU.
// That is how one that was open before the policy comes to light.
type repeats struct {
	seen  map[sighting]struct{}
	since time.Duration
}

type sighting struct {
	client     netip.AddrPort
	server     netip.Addr
	service    table.Service
	generation uint32
}

// has notes an event, and reports whether it is a later packet of an allowed
// connection that was reported under the same rules.
func (r *repeats) has(event datapath.Event) bool {
	if !event.Allowed() || event.AllowedInAudit() {
		return false
	}
	if r.seen == nil || len(r.seen) == memorySize || event.Uptime-r.since > memorySpan {
		r.seen, r.since = map[sighting]struct{}{}, event.Uptime
	}
	key := sighting{netip.AddrPortFrom(event.Client, event.ClientPort), event.Server, event.Service, event.Generation}
	_, seen := r.seen[key]
	r.seen[key] = struct{}{}
	return seen && !event.Opening
}
