// Command load asks a CA on this machine for certificates as Istio's clients do, checks every reply, and prints
// what happened as JSON. It exits with 1 if any reply is wrong.
//
// Real clients have cores of their own, and this program shares the CA's. So it checks the replies only once the clock
// has stopped, and seldom collects garbage.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"runtime/debug"
	"time"
)

var (
	address     = flag.String("address", "", "the CA's loopback IP:PORT")
	rootFile    = flag.String("root", "", "the root that the CA must sign under, as PEM")
	callersFile = flag.String("callers", "", "tokens, identities and CSRs, as JSON")
	shapeName   = flag.String("shape", "", "sidecars, ztunnels, storm, flood or loud")
	requests    = flag.Int("requests", 0, "how many certificates to ask for")
	first       = flag.Int("first", 0, "the number of the first sidecar or ztunnel to use")
	inFlight    = flag.Int("in-flight", 64, "calls at once, except in a flood")
	rate        = flag.Float64("rate", 1000, "calls a second, for flood")
	timeout     = flag.Duration("timeout", 5*time.Minute, "when to give up on what is left")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "load:", err)
		os.Exit(1)
	}
}

func run() error {
	if target, err := netip.ParseAddrPort(*address); err != nil || !target.Addr().IsLoopback() {
		return fmt.Errorf("-address %q is not a loopback IP:PORT", *address)
	}
	shape, known := shapes[*shapeName]
	if !known {
		return fmt.Errorf("-shape %q is not sidecars, ztunnels, storm, flood or loud", *shapeName)
	}
	callers, err := readCallers(*callersFile)
	if err != nil {
		return err
	}
	checker, err := newChecker(*rootFile)
	if err != nil {
		return err
	}

	debug.SetGCPercent(400)
	ctx, giveUp := context.WithCancel(context.Background())
	// Not a context deadline, which gRPC would send to the CA: Istio's clients set none.
	time.AfterFunc(*timeout, giveUp)
	client := &client{ctx: ctx, roots: checker.roots, tally: newTally()}
	shape(client, callers)
	summary := client.tally.summary(*requests)
	for _, reply := range client.tally.replies {
		if err := checker.check(reply); err != nil {
			return fmt.Errorf("wrong reply for %s: %w", reply.asked.Identity, err)
		}
	}
	return json.NewEncoder(os.Stdout).Encode(summary)
}
