version: 1
about:
  summary: The Hugging Face Hub and the storage hosts that its downloads are sent to.
  source: >-
    Hugging Face's table under "Downloading behind a proxy or firewall", huggingface.co/docs/hub/models-downloading,
    read in a stored copy. The wildcards also cover regional hosts that other projects list.
  date: 2026-12-25
  left_out: Spaces and inference endpoints, which run anyone's code. Telemetry shares the Hub's host, so it has no preset.
allow:
  - host: huggingface.co:443
    note: Accepts uploads, also to another person's account if the agent is given their token.
  - {host: "*.xethub.hf.co:443", note: "Xet storage, US. Accepts uploads."}
  - {host: "*.xethub-eu.hf.co:443", note: "Xet storage, EU. Accepts uploads."}
  - {host: "*.cdn.hf.co:443", note: Downloads.}
  - {host: cdn-lfs.hf.co:443, note: Downloads.}
  - {host: cdn-lfs-us-1.hf.co:443, note: Downloads.}
  - {host: cdn-lfs-eu-1.hf.co:443, note: Downloads.}
tests:
  allow:
    - https://huggingface.co/api/models
    - https://cas-server.xethub.hf.co
    - https://transfer.xethub-eu.hf.co
    - https://us.aws.cdn.hf.co
    - https://cdn-lfs-us-1.hf.co
  deny: [https://acme-demo.hf.space, https://router.huggingface.co]
