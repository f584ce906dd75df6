global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files: [alerts.yml]

scrape_configs:
  - job_name: maculens
    dns_sd_configs:
      - { names: [replica], type: A, port: 8000 }
  - job_name: maculens-watch
    dns_sd_configs:
      - { names: [maculens-pacs], type: A, port: 8000 }
