"""The load balancer. It sends each request to a prefill and a decode worker, and relays the answer."""
