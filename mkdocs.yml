site_name: agentguard
site_description: Make an AI agent finish on time, with the best answer it has, and never lose or repeat finished work.
strict: true
theme:
  name: mkdocs
  highlightjs: false  # It would be fetched from another site.
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins]
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
nav:
  - Home: index.md
  - Start: [tutorial.md, recipes.md, alternatives.md]
  - Time and money: [budgets.md, spend.md, steps.md, blocking.md, interruption.md, http.md, scheduling.md]
  - Runs: [runs.md, values.md, steering.md, stores.md]
  - Agents: [agents.md, pydantic-ai.md, langchain.md, openai-agents.md, mcp.md, celery.md, temporal.md]
  - Learning: [learned-timeouts.md, predictor.md, history.md]
  - Tools: [tracing.md, dashboard.md, scan.md, command-line.md]
  - Look up: [settings.md, reference.md, glossary.md, performance.md, architecture.md]
