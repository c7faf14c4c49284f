// Plays a partner with go-spiffe's own packages.
//
//	fetch DOMAIN URL ROOTS [ENDPOINT-ID]  prints the bundle at URL: by https_spiffe if an ID is given, else by https_web
//	serve DOMAIN ADDRESS ROOTS CHAIN KEY  serves a bundle of ROOTS, which it reads for each request
//	verify CHAIN...                       prints the ID of each chain that the Workload API's bundles vouch for, or "refused"
package main

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/federation"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func fetch(domain spiffeid.TrustDomain, url, roots string, endpointID ...string) {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(must(os.ReadFile(roots)))
	profile := federation.WithWebPKIRoots(pool)
	if len(endpointID) > 0 {
		profile = federation.WithSPIFFEAuth(must(x509bundle.Load(domain, roots)), must(spiffeid.FromString(endpointID[0])))
	}
	bundle := must(federation.FetchBundle(context.Background(), domain, url, profile))
	fmt.Println(string(must(bundle.Marshal())))
}

type rootsFile string

func (path rootsFile) GetBundleForTrustDomain(domain spiffeid.TrustDomain) (*spiffebundle.Bundle, error) {
	roots := must(x509bundle.Load(domain, string(path)))
	bundle := spiffebundle.FromX509Bundle(roots)
	bundle.SetRefreshHint(time.Second)
	bundle.SetSequenceNumber(uint64(must(os.Stat(string(path))).ModTime().UnixMilli()))
	return bundle, bundle.AddJWTAuthority("from-go", roots.X509Authorities()[0].PublicKey)
}

func verify(paths []string) {
	beside := must(workloadapi.FetchX509Context(context.Background())).Bundles
	alone := must(workloadapi.FetchX509Bundles(context.Background()))
	for _, path := range paths {
		var chain [][]byte
		for block, rest := pem.Decode(must(os.ReadFile(path))); block != nil; block, rest = pem.Decode(rest) {
			if block.Type == "CERTIFICATE" {
				chain = append(chain, block.Bytes)
			}
		}
		id, _, err := x509svid.ParseAndVerify(chain, beside)
		if _, _, other := x509svid.ParseAndVerify(chain, alone); (err == nil) != (other == nil) {
			log.Fatal("the two calls give different bundles: ", err, other)
		} else if err != nil {
			fmt.Println("refused")
		} else {
			fmt.Println(id)
		}
	}
}

func main() {
	switch command, args := os.Args[1], os.Args[2:]; command {
	case "fetch":
		fetch(must(spiffeid.TrustDomainFromString(args[0])), args[1], args[2], args[3:]...)
	case "serve":
		handler := must(federation.NewHandler(must(spiffeid.TrustDomainFromString(args[0])), rootsFile(args[2])))
		log.Fatal(http.ListenAndServeTLS(args[1], args[3], args[4], handler))
	case "verify":
		verify(args)
	}
}
