from .timeline import leading_rank as leading_rank
from .timeline import rank_groups as rank_groups
