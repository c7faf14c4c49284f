"""A service-mesh certificate authority. The command line is the interface: every module here is private."""
