from tracetui.report.words import subject as subject  # ALIAS
