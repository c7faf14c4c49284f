package main

import (
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"os"
)

// A workload is one certificate to ask for.
type workload struct {
	Identity string
	CSR      csr
}

type sidecar struct {
	Token string
	workload
}

type ztunnel struct {
	Token     string
	Workloads []workload
}

type callers struct {
	Sidecars []sidecar
	Ztunnels []ztunnel
}

// A csr is parsed as it is read, so that none of that is timed.
type csr struct {
	text      string
	publicKey []byte
}

func (c *csr) UnmarshalText(text []byte) error {
	block, _ := pem.Decode(text)
	if block == nil {
		return fmt.Errorf("a CSR is not PEM")
	}
	request, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return err
	}
	*c = csr{string(text), request.RawSubjectPublicKeyInfo}
	return nil
}

func readCallers(path string) (*callers, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var all callers
	if err := json.Unmarshal(data, &all); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &all, nil
}
