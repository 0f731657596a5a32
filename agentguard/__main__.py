from agentguard._cli import main

main()
