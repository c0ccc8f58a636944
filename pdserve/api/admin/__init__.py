"""What a worker does over HTTP besides generating: health and control routes, information and metrics, its OpenAPI
document, and registering with a balancer."""
