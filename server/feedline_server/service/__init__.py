"""The gRPC server: calls, authentication, health checks, metrics and frame transports."""
