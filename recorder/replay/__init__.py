"""Run each op twice, so that one run names the ops that disagree with themselves."""
