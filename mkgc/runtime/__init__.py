"""Work queues, controller loops and task helpers. Independent of Kubernetes and Kueue."""
