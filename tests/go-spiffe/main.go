// Prints the ID and serial of each certificate that go-spiffe receives from
// SPIFFE_ENDPOINT_SOCKET and can verify under the bundle that came with it.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	source, err := workloadapi.NewX509Source(context.Background())
	check(err)
	for {
		svid, err := source.GetX509SVID()
		check(err)
		bundles, err := workloadapi.FetchX509Bundles(context.Background())
		check(err)
		_, _, err = x509svid.Verify(svid.Certificates, bundles)
		check(err)
		id, _, err := x509svid.Verify(svid.Certificates, source)
		check(err)
		fmt.Println(id, svid.Certificates[0].SerialNumber)
		<-source.Updated()
	}
}
