// Makes the Workload API's JWT calls on SPIFFE_ENDPOINT_SOCKET with go-spiffe.
//
//	fetch AUDIENCE [SPIFFE-ID]   prints a token, or the status of the refusal
//	validate AUDIENCE TOKEN...   prints a line for each: go-spiffe's verdict under the agent's bundles, then the agent's
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	"google.golang.org/grpc/status"
)

func fetch(ctx context.Context, audience string, subject []string) {
	params := jwtsvid.Params{Audience: audience}
	if len(subject) > 0 {
		params.Subject = spiffeid.RequireFromString(subject[0])
	}
	if svid, err := workloadapi.FetchJWTSVID(ctx, params); err != nil {
		fmt.Println(status.Code(err))
	} else {
		fmt.Println(svid.Marshal())
	}
}

func validate(ctx context.Context, audience string, tokens []string) {
	bundles, err := workloadapi.FetchJWTBundles(ctx)
	if err != nil {
		log.Fatal(err)
	}
	for _, token := range tokens {
		own, agents := "refused", ""
		if svid, err := jwtsvid.ParseAndValidate(token, bundles, []string{audience}); err == nil {
			own = svid.ID.String()
		}
		// An error of go-spiffe's own, after the agent said yes, has the status Unknown.
		if svid, err := workloadapi.ValidateJWTSVID(ctx, token, audience); err != nil {
			agents = status.Code(err).String()
		} else {
			agents = svid.ID.String()
		}
		fmt.Println(own, agents)
	}
}

func main() {
	calls := map[string]func(context.Context, string, []string){"fetch": fetch, "validate": validate}
	calls[os.Args[1]](context.Background(), os.Args[2], os.Args[3:])
}
