self-hosted-runner:
  labels: [mi355x]
