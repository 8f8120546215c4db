package publish

import "time"

// WatchBudget is the bytes a second, summed over all agents, that batch writes
// may cost the API server before new pods start to wait for company.
const WatchBudget = 64 << 20

// budget is a token bucket that holds a second's worth. Writes that cannot wait
// overdraw it, by a second's worth at most.
type budget struct {
	watchers int
	// spent is how far the bucket is from full, in bytes.
	spent float64
	at    time.Time
}

func (b *budget) refill(now time.Time) {
	if now.After(b.at) {
		b.spent = max(0, b.spent-now.Sub(b.at).Seconds()*WatchBudget)
		b.at = now
	}
}

func (b *budget) charge(bytes int) {
	b.spent = min(b.spent+float64(bytes)*float64(max(1, b.watchers)), 2*WatchBudget)
}

func (b *budget) funded() bool { return b.spent <= WatchBudget }

func (b *budget) fundedAt() time.Time {
	return b.at.Add(time.Duration((b.spent/WatchBudget-1)*float64(time.Second)) + time.Millisecond)
}
