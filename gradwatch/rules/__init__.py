"""One file for each kind of finding. After a change here, run `python -m tools.generate`."""

from gradwatch.rules.base import Rule
from gradwatch.rules.desync.grad_mismatch import GradMismatch
from gradwatch.rules.desync.graph_reused import GraphReused
from gradwatch.rules.desync.inplace_modified import InplaceModified
from gradwatch.rules.desync.layer_mismatch import LayerMismatch
from gradwatch.rules.desync.pruned_regrowth import PrunedRegrowth
from gradwatch.rules.desync.replica_drift import ReplicaDrift
from gradwatch.rules.desync.shared_parameter import SharedParameter
from gradwatch.rules.desync.stale_copy import StaleCopy
from gradwatch.rules.desync.stale_graph import StaleGraph
from gradwatch.rules.desync.stale_parameter import StaleParameter
from gradwatch.rules.desync.stale_scheduler import StaleScheduler
from gradwatch.rules.desync.state_lost import StateLost
from gradwatch.rules.desync.state_mismatch import StateMismatch
from gradwatch.rules.desync.unregistered_parameter import UnregisteredParameter
from gradwatch.rules.desync.untied_parameter import UntiedParameter
from gradwatch.rules.desync.untracked_parameter import UntrackedParameter
from gradwatch.rules.health.disconnected_parameter import DisconnectedParameter
from gradwatch.rules.health.gradient_buildup import GradientBuildup
from gradwatch.rules.health.hang import Hang
from gradwatch.rules.health.nonfinite_gradient import NonfiniteGradient
from gradwatch.rules.health.stalled_update import StalledUpdate
from gradwatch.rules.leaks.graph_growth import GraphGrowth
from gradwatch.rules.leaks.graph_leak import GraphLeak
from gradwatch.rules.leaks.hook_leak import HookLeak
from gradwatch.rules.leaks.host_leak import HostLeak
from gradwatch.rules.leaks.model_leak import ModelLeak
from gradwatch.rules.leaks.slowdown import Slowdown
from gradwatch.rules.leaks.tensor_leak import TensorLeak
from gradwatch.rules.memory.fragmentation import Fragmentation
from gradwatch.rules.memory.memory_exhaustion import MemoryExhaustion
from gradwatch.rules.memory.out_of_memory import OutOfMemory

# They hear each event in this order, so a rule that explains another's evidence comes before it.
RULES: tuple[type[Rule], ...] = (
    GraphGrowth,
    GraphLeak,
    ModelLeak,
    TensorLeak,
    HostLeak,
    HookLeak,
    Slowdown,
    MemoryExhaustion,
    Fragmentation,
    OutOfMemory,
    InplaceModified,
    GraphReused,
    StaleGraph,
    GradMismatch,
    StateMismatch,
    LayerMismatch,
    UnregisteredParameter,
    SharedParameter,
    StaleParameter,
    UntrackedParameter,
    UntiedParameter,
    StateLost,
    StaleScheduler,
    StaleCopy,
    PrunedRegrowth,
    ReplicaDrift,
    DisconnectedParameter,
    GradientBuildup,
    StalledUpdate,
    NonfiniteGradient,
    Hang,
)

# A rank can hang before it has a watch, and so before it has rules.
diagnose_hang = Hang.diagnose
