package main

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"
)

const (
	lifetime = 24 * time.Hour
	// A reply can take this long to arrive.
	lateness = 5 * time.Minute
)

type reply struct {
	asked    workload
	chain    []string
	received time.Time
}

type checker struct {
	root    *x509.Certificate
	roots   *x509.CertPool
	serials map[string]bool
}

func newChecker(rootFile string) (*checker, error) {
	text, err := os.ReadFile(rootFile)
	if err != nil {
		return nil, err
	}
	root, err := parse(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", rootFile, err)
	}
	roots := x509.NewCertPool()
	roots.AddCert(root)
	return &checker{root: root, roots: roots, serials: map[string]bool{}}, nil
}

// check accepts only a new leaf for the workload's key and identity, signed by the root, and followed by that root.
func (c *checker) check(r reply) error {
	chain, asked := r.chain, r.asked
	if len(chain) < 2 {
		return fmt.Errorf("it has %d elements", len(chain))
	}
	if last, _ := pem.Decode([]byte(chain[len(chain)-1])); last == nil || !bytes.Equal(last.Bytes, c.root.Raw) {
		return errors.New("its last element is not the root")
	}
	leaf, err := parse(chain[0])
	if err != nil {
		return err
	}
	// Verify is content with any one of the usages that it is given, so the other is looked for below.
	options := x509.VerifyOptions{Roots: c.roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	if _, err := leaf.Verify(options); err != nil {
		return err
	}
	serial := string(leaf.SerialNumber.Bytes())
	switch {
	case len(leaf.URIs) != 1 || leaf.URIs[0].String() != asked.Identity || len(leaf.DNSNames) > 0:
		return fmt.Errorf("the leaf names %v %v", leaf.URIs, leaf.DNSNames)
	case !bytes.Equal(leaf.RawSubjectPublicKeyInfo, asked.CSR.publicKey):
		return errors.New("the leaf has another key than the CSR")
	case leaf.IsCA || !slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageServerAuth):
		return errors.New("the leaf is not for both ends of a TLS connection, and nothing else")
	case (leaf.NotAfter.Sub(r.received) - lifetime).Abs() > lateness:
		return fmt.Errorf("the leaf ends at %v", leaf.NotAfter)
	case c.serials[serial]:
		return errors.New("the leaf repeats a serial number")
	}
	c.serials[serial] = true
	return nil
}

func parse(text string) (*x509.Certificate, error) {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return nil, errors.New("a certificate is not PEM")
	}
	return x509.ParseCertificate(block.Bytes)
}
