line:
  slope: 2.5
  points: 100
descent:
  steps: 50
  rate: 0.5
