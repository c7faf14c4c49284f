package main

import (
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc/status"
)

type tally struct {
	started   time.Time
	cpuBefore time.Duration
	redials   atomic.Int64

	mutex           sync.Mutex
	issued, refused []time.Duration
	replies         []reply
	errors          map[string]int
	offeredFor      time.Duration
}

type summary struct {
	Seconds    float64 `json:"seconds"`
	OfferedFor float64 `json:"offered_for,omitempty"`
	CPUSeconds float64 `json:"cpu_seconds"`
	Issued     int     `json:"issued"`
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
	return &tally{started: time.Now(), cpuBefore: cpuTime(), errors: map[string]int{}}
}

func (t *tally) count(answer reply, err error, latency time.Duration) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if err == nil {
		t.issued = append(t.issued, latency)
		t.replies = append(t.replies, answer)
	} else {
		t.refused = append(t.refused, latency)
		t.errors[status.Code(err).String()]++
	}
}

func (t *tally) summary(requests int) summary {
	return summary{
		Seconds:      time.Since(t.started).Seconds(),
		OfferedFor:   t.offeredFor.Seconds(),
		CPUSeconds:   (cpuTime() - t.cpuBefore).Seconds(),
		Issued:       len(t.issued),
		Failed:       requests - len(t.issued),
		Errors:       t.errors,
		Redials:      t.redials.Load(),
		P50Ms:        percentileMs(t.issued, 50),
		P99Ms:        percentileMs(t.issued, 99),
		RefusalP99Ms: percentileMs(t.refused, 99),
	}
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		panic(err) // it fails only on a wrong argument
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func percentileMs(latencies []time.Duration, percent int) float64 {
	if len(latencies) == 0 {
		return 0
	}
	slices.Sort(latencies)
	return latencies[len(latencies)*percent/100].Seconds() * 1000
}
