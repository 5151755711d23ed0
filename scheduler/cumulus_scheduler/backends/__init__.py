"""Where jobs run. A backend keeps the queue, and starts, stops and observes attempts."""
