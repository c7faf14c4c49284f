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
	if len(r.chain) < 2 {
		return fmt.Errorf("it has %d elements", len(r.chain))
	}
	// A root that signs may come twice: as the chain, and as the root.
	for _, element := range r.chain[1:] {
		if block, _ := pem.Decode([]byte(element)); block == nil || !bytes.Equal(block.Bytes, c.root.Raw) {
			return errors.New("what follows the leaf is not the root")
		}
	}
	leaf, err := parse(r.chain[0])
	if err != nil {
		return err
	}
	anyUsage := []x509.ExtKeyUsage{x509.ExtKeyUsageAny}
	if _, err := leaf.Verify(x509.VerifyOptions{Roots: c.roots, CurrentTime: r.received, KeyUsages: anyUsage}); err != nil {
		return err
	}
	serial := string(leaf.SerialNumber.Bytes())
	names := len(leaf.URIs) + len(leaf.DNSNames) + len(leaf.EmailAddresses) + len(leaf.IPAddresses)
	switch {
	case names != 1 || len(leaf.URIs) != 1 || leaf.URIs[0].String() != r.asked.Identity:
		return fmt.Errorf("the leaf names %v, of %d names in all", leaf.URIs, names)
	case !bytes.Equal(leaf.RawSubjectPublicKeyInfo, r.asked.CSR.publicKey):
		return errors.New("the leaf has another key than the CSR")
	case !isForTLSAlone(leaf):
		return errors.New("the leaf is not for both ends of a TLS connection, and nothing else")
	case (leaf.NotAfter.Sub(r.received) - lifetime).Abs() > lateness:
		return fmt.Errorf("the leaf ends at %v", leaf.NotAfter)
	case c.serials[serial]:
		return errors.New("the leaf repeats a serial number")
	}
	c.serials[serial] = true
	return nil
}

func isForTLSAlone(leaf *x509.Certificate) bool {
	bothEnds := []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}
	return !leaf.IsCA &&
		leaf.KeyUsage&^x509.KeyUsageKeyEncipherment == x509.KeyUsageDigitalSignature &&
		slices.Equal(slices.Sorted(slices.Values(leaf.ExtKeyUsage)), bothEnds) &&
		len(leaf.UnknownExtKeyUsage) == 0
}

func parse(text string) (*x509.Certificate, error) {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return nil, errors.New("a certificate is not PEM")
	}
	return x509.ParseCertificate(block.Bytes)
}
