from tracetui.comparison.step.exchanges import members as members  # ALIAS
from tracetui.report.words import rank_ranges as rank_ranges
from tracetui.report.words import ranks_words as ranks_words
