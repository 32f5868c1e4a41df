"""The end-to-end test: the chart and the image on real kubelets. Run it with `make e2e`."""
