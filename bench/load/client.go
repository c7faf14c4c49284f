package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/structpb"
	security "istio.io/api/security/v1alpha1"
)

type client struct {
	ctx   context.Context
	roots *x509.CertPool
	tally *tally

	dialled atomic.Uint32
}

// dial prepares a connection, which the first call opens with a full handshake.
func (c *client) dial() *grpc.ClientConn {
	// Each has a loopback address of its own, as each pod has, since the CA lets addresses take turns.
	number := c.dialled.Add(1)
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 1, byte(number>>8), byte(number))}}
	settings := &tls.Config{RootCAs: c.roots, ServerName: "istiod.istio-system.svc"}
	connection, err := grpc.NewClient(
		"passthrough:///"+*address,
		grpc.WithTransportCredentials(credentials.NewTLS(settings)),
		grpc.WithContextDialer(func(ctx context.Context, to string) (net.Conn, error) { return dialer.DialContext(ctx, "tcp", to) }),
		// No buffers of its own for each of many thousand connections.
		grpc.WithReadBufferSize(0),
		grpc.WithWriteBufferSize(4096),
	)
	if err != nil {
		panic(err) // the options are constant, and the address has been checked
	}
	return connection
}

func (c *client) asSidecar(connection *grpc.ClientConn, caller sidecar, since time.Time) error {
	return c.call(connection, caller.Token, caller.workload, "CertSigner", "", since)
}

func (c *client) asZtunnel(connection *grpc.ClientConn, caller ztunnel, turn int) error {
	asked := caller.Workloads[turn%len(caller.Workloads)]
	return c.call(connection, caller.Token, asked, "ImpersonatedIdentity", asked.Identity, time.Now())
}

// call counts one attempt, whose latency runs from `since`.
func (c *client) call(connection *grpc.ClientConn, token string, asked workload, key, value string, since time.Time) error {
	request := &security.IstioCertificateRequest{
		Csr:              asked.CSR.text,
		ValidityDuration: int64(lifetime.Seconds()),
		Metadata:         &structpb.Struct{Fields: map[string]*structpb.Value{key: structpb.NewStringValue(value)}},
	}
	ctx := metadata.AppendToOutgoingContext(c.ctx, "authorization", "Bearer "+token, "clusterid", "Kubernetes")
	response, err := security.NewIstioCertificateServiceClient(connection).CreateCertificate(ctx, request)
	c.tally.count(reply{asked, response.GetCertChain(), time.Now()}, err, time.Since(since))
	return err
}

func (c *client) sleep(duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-c.ctx.Done():
	}
}
