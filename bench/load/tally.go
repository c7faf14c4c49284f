package main

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"
)

type tally struct {
	started time.Time
	redials atomic.Int64

	mutex           sync.Mutex
	issued, refused []time.Duration
	errors          map[string]int
}

type summary struct {
	Seconds float64 `json:"seconds"`
	Issued  int     `json:"issued"`
	// Requests that got no certificate in the end.
	Failed int `json:"failed"`
	// Failed attempts, by status.
	Errors       map[string]int `json:"errors"`
	Redials      int64          `json:"redials"`
	P50Ms        float64        `json:"p50_ms"`
	P99Ms        float64        `json:"p99_ms"`
	RefusalP99Ms float64        `json:"refusal_p99_ms"`
}

func newTally() *tally {
	return &tally{started: time.Now(), errors: map[string]int{}}
}

func (t *tally) count(err error, latency time.Duration) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if err == nil {
		t.issued = append(t.issued, latency)
	} else {
		t.refused = append(t.refused, latency)
		t.errors[status.Code(err).String()]++
	}
}

func (t *tally) summary(requests int) summary {
	return summary{
		Seconds:      time.Since(t.started).Seconds(),
		Issued:       len(t.issued),
		Failed:       requests - len(t.issued),
		Errors:       t.errors,
		Redials:      t.redials.Load(),
		P50Ms:        percentileMs(t.issued, 50),
		P99Ms:        percentileMs(t.issued, 99),
		RefusalP99Ms: percentileMs(t.refused, 99),
	}
}

func percentileMs(latencies []time.Duration, percent int) float64 {
	if len(latencies) == 0 {
		return 0
	}
	slices.Sort(latencies)
	return latencies[len(latencies)*percent/100].Seconds() * 1000
}
