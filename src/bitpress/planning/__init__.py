"""All that is settled before any work: the plan, the schedule, the engines' rules, memory and time."""
