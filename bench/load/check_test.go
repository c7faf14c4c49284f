package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"math/big"
	"net/url"
	"strings"
	"testing"
	"time"
)

const web = "spiffe://cluster.local/ns/demo/sa/web"

// A draft is a right reply that has not been signed yet.
type draft struct {
	leaf        x509.Certificate
	key, signer ed25519.PrivateKey
	tail        []string
}

func TestEachWrongReplyIsRefusedForItsOwnReason(t *testing.T) {
	// Replies are judged as of their arrival, not of the check.
	received := time.Now().Add(-time.Hour)
	rootKey, workloadKey, otherKey := newKey(), newKey(), newKey()
	template := &x509.Certificate{NotAfter: received.Add(2 * lifetime), IsCA: true, BasicConstraintsValid: true}
	rootPEM := issue(template, template, rootKey, rootKey)
	root := must(parse(rootPEM))
	check := &checker{root: root, roots: x509.NewCertPool(), serials: map[string]bool{}}
	check.roots.AddCert(root)
	asked := workload{web, csr{publicKey: must(x509.MarshalPKIXPublicKey(workloadKey.Public()))}}

	for number, each := range []struct {
		spoil  func(*draft)
		reason string
	}{
		{func(d *draft) {}, ""},
		{func(d *draft) { d.leaf.SerialNumber = big.NewInt(1) }, "repeats a serial"},
		{func(d *draft) { d.tail = nil }, "1 elements"},
		{func(d *draft) { d.tail = []string{"garbage", rootPEM} }, "is not the root"},
		{func(d *draft) { d.signer = otherKey }, "unknown authority"},
		{func(d *draft) { d.leaf.NotBefore = received.Add(time.Minute) }, "not yet valid"},
		{func(d *draft) { d.leaf.NotAfter = received.Add(lifetime / 2) }, "ends at"},
		{func(d *draft) { d.leaf.URIs[0].Path += "master" }, "the leaf names"},
		{func(d *draft) { d.leaf.EmailAddresses = []string{"web@example.com"} }, "the leaf names"},
		{func(d *draft) { d.key = otherKey }, "another key"},
		{func(d *draft) { d.leaf.IsCA, d.leaf.BasicConstraintsValid = true, true }, "nothing else"},
		{func(d *draft) { d.leaf.KeyUsage |= x509.KeyUsageCertSign }, "nothing else"},
		{func(d *draft) { d.leaf.ExtKeyUsage[0] = x509.ExtKeyUsageCodeSigning }, "nothing else"},
	} {
		d := draft{key: workloadKey, signer: rootKey, tail: []string{rootPEM}, leaf: x509.Certificate{
			SerialNumber: big.NewInt(int64(number + 1)),
			NotAfter:     received.Add(lifetime),
			URIs:         []*url.URL{must(url.Parse(web))},
			KeyUsage:     x509.KeyUsageDigitalSignature,
			ExtKeyUsage:  []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
		}}
		each.spoil(&d)
		chain := append([]string{issue(&d.leaf, template, d.key, d.signer)}, d.tail...)
		err := check.check(reply{asked, chain, received})
		if (err == nil) != (each.reason == "") || err != nil && !strings.Contains(err.Error(), each.reason) {
			t.Errorf("case %d: got %v, want %q", number, err, each.reason)
		}
	}
}

func issue(template, parent *x509.Certificate, key, signer ed25519.PrivateKey) string {
	der := must(x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer))
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func newKey() ed25519.PrivateKey {
	_, key, err := ed25519.GenerateKey(nil)
	return must(key, err)
}

func must[Value any](value Value, err error) Value {
	if err != nil {
		panic(err)
	}
	return value
}
