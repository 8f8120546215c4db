package datapath

// Counter names something that the programs count, from their loading on.
type Counter = picketCounter

// The counters.
const (
	// DeniedIngress and DeniedEgress count dropped packets.
	DeniedIngress = picketCounterCOUNTER_DENIED_INGRESS
	DeniedEgress  = picketCounterCOUNTER_DENIED_EGRESS
	// Forged counts the frames that the source guard dropped.
	Forged = picketCounterCOUNTER_FORGED
	// WouldDeny and WouldAllow count the new connections whose verdict audit
	// policies would change.
	WouldDeny  = picketCounterCOUNTER_WOULD_DENY
	WouldAllow = picketCounterCOUNTER_WOULD_ALLOW
	// EventsLeftOut counts the flow events that were over the rate limit.
	EventsLeftOut = picketCounterCOUNTER_EVENTS_LEFT_OUT
)

// Count returns a counter's sum over all CPUs.
func (d *Datapath) Count(counter Counter) (uint64, error) {
	var perCPU []uint64
	err := d.objects.PicketCounters.Lookup(counter, &perCPU)
	var sum uint64
	for _, n := range perCPU {
		sum += n
	}
	return sum, err
}
