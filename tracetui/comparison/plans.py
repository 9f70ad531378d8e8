from .step.events import Plans as Plans  # ALIAS
from .step.events import Records as Records
