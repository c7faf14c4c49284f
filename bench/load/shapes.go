package main

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const callsPerZtunnel = 8

var (
	shapes = map[string]func(*client, *callers){
		"sidecars": sidecars, "ztunnels": ztunnels, "storm": storm, "flood": flood, "loud": loud,
	}
	retried = []codes.Code{codes.Unavailable, codes.Internal, codes.Aborted, codes.ResourceExhausted}
)

// sidecars gives each request a connection, a token and a CSR of its own.
func sidecars(c *client, all *callers) {
	share(c, *inFlight, func(_, turn int) {
		connection := c.dial()
		defer connection.Close()
		c.asSidecar(connection, all.Sidecars[(*first+turn)%len(all.Sidecars)], time.Now())
	})
}

// ztunnels keep their connections, and ask for the identities on their nodes.
func ztunnels(c *client, all *callers) {
	connections := dialAll(c, min(len(all.Ztunnels), max(1, *inFlight/callsPerZtunnel)))
	share(c, len(connections)*callsPerZtunnel, func(worker, turn int) {
		node := worker / callsPerZtunnel
		c.asZtunnel(connections[node], all.Ztunnels[(*first+node)%len(all.Ztunnels)], turn)
	})
}

// storm is sidecars that behave as pilot-agent does: each tries until it has a certificate, with a new connection
// after five failures, and then leaves its connection open.
func storm(c *client, all *callers) {
	share(c, *inFlight, func(_, turn int) {
		caller, started := all.Sidecars[(*first+turn)%len(all.Sidecars)], time.Now()
		for pause := 500 * time.Millisecond; c.ctx.Err() == nil; pause = min(pause*3/2, time.Minute) {
			connection := c.dial()
			if withRetries(c, func() error { return c.asSidecar(connection, caller, started) }) == nil {
				return
			}
			connection.Close()
			c.tally.redials.Add(1)
			c.sleep(jittered(pause, 0.5))
		}
	})
}

// flood starts calls at a fixed rate over every ztunnel's connection, whether or not answers come. Each is retried
// until it has a certificate.
func flood(c *client, all *callers) {
	connections := dialAll(c, len(all.Ztunnels))
	started := time.Now()
	var group sync.WaitGroup
	for turn := 0; turn < *requests && c.ctx.Err() == nil; turn++ {
		time.Sleep(time.Duration(float64(turn) / *rate * float64(time.Second)) - time.Since(started))
		group.Go(func() {
			node := turn % len(connections)
			attempt := func() error { return c.asZtunnel(connections[node], all.Ztunnels[node], turn/len(connections)) }
			for pause := 500 * time.Millisecond; withRetries(c, attempt) != nil && c.ctx.Err() == nil; pause = min(pause*3/2, time.Minute) {
				c.sleep(jittered(pause, 0.5))
			}
		})
	}
	c.tally.offeredFor = time.Since(started)
	group.Wait()
}

// loud is one ztunnel that keeps all its calls open on one connection.
func loud(c *client, all *callers) {
	connection := c.dial()
	share(c, *inFlight, func(_, turn int) { c.asZtunnel(connection, all.Ztunnels[0], turn) })
}

// share hands the requests out to workers that each make one at a time.
func share(c *client, workers int, request func(worker, turn int)) {
	var taken atomic.Int64
	var group sync.WaitGroup
	for worker := range workers {
		group.Go(func() {
			for turn := int(taken.Add(1)); turn <= *requests && c.ctx.Err() == nil; turn = int(taken.Add(1)) {
				request(worker, turn-1)
			}
		})
	}
	group.Wait()
}

func dialAll(c *client, count int) []*grpc.ClientConn {
	connections := make([]*grpc.ClientConn, count)
	for index := range connections {
		connections[index] = c.dial()
	}
	return connections
}

func withRetries(c *client, attempt func() error) error {
	err := attempt()
	for pause := 100 * time.Millisecond; pause < time.Second && slices.Contains(retried, status.Code(err)); pause *= 2 {
		c.sleep(jittered(pause, 0.1))
		err = attempt()
	}
	return err
}

func jittered(pause time.Duration, part float64) time.Duration {
	return time.Duration(float64(pause) * (1 + part*(2*rand.Float64()-1)))
}
