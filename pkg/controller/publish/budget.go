package publish

import "time"

// The bytes a second, summed over all agents, that batch writes may cost the API server.
const (
	// WatchBudget is where new pods start to wait for company, for a batch period.
	WatchBudget = 64 << 20
	// WatchCeiling is where new and deleted pods wait for as long as it takes.
	// It fits 100 full batches a second for 5,000 agents.
	WatchCeiling = 2 << 30
)

// budget is a token bucket that holds a second's worth. Writes that cannot wait
// overdraw it, by a second's worth at most.
type budget struct {
	perSecond float64
	// spent is how far the bucket is from full, in bytes.
	spent float64
	at    time.Time
}

func (b *budget) refill(now time.Time) {
	if now.After(b.at) {
		b.spent = max(0, b.spent-now.Sub(b.at).Seconds()*b.perSecond)
		b.at = now
	}
}

func (b *budget) charge(bytes int64) { b.spent = min(b.spent+float64(bytes), 2*b.perSecond) }

func (b *budget) funded() bool { return b.spent <= b.perSecond }

func (b *budget) fundedAt() time.Time {
	return b.at.Add(time.Duration((b.spent/b.perSecond-1)*float64(time.Second)) + time.Millisecond)
}
