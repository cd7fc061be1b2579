"""Replacing values that may be secrets with digests, before they are saved or shown."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cache
from os import fsencode

# By prefix, the settings whose values are text, such as an algorithm, a device or a path. One that
# takes a small number or a switch need not be listed, as no such value can be a secret.
_KNOWN = {
    "NCCL_": """ALGO PROTO NET NET_PLUGIN NET_GDR_LEVEL P2P_LEVEL TUNER_PLUGIN PROFILER_PLUGIN
        TUNER_CONFIG_FILE CONF_FILE TOPO_FILE GRAPH_FILE SOCKET_IFNAME SOCKET_FAMILY IB_HCA IB_PKEY
        IB_ADDR_FAMILY IB_ADDR_RANGE OOB_NET_IFNAME DEBUG DEBUG_SUBSYS LAUNCH_MODE VERSION
        THREAD_THRESHOLDS""",
    "HOROVOD_": """FUSION_THRESHOLD CYCLE_TIME CONTROLLER CPU_OPERATIONS GLOO_IFACE LOG_LEVEL
        THREAD_AFFINITY TIMELINE""",
    "OMPI_MCA_": """btl pml mtl osc coll op io smsc accelerator (btl_tcp|oob_tcp)_if_(in|ex)clude
        btl_openib_if_(in|ex)clude btl_openib_receive_queues
        btl_vader_single_copy_mechanism mtl_ofi_provider_include
        mtl_ofi_provider_exclude opal_common_ofi_provider_include opal_common_ucx_tls pml_ucx_tls
        opal_common_ucx_devices pml_ucx_devices hwloc_base_binding_policy rmaps_base_mapping_policy
        rmaps_base_ranking_policy coll_tuned_[a-z_]+_algorithm coll_tuned_dynamic_rules_filename
        coll_han_dynamic_rules_filename mca_base_param_files mca_base_envar_file_prefix""",
    "I_MPI_": """ADJUST_(ALL|BARRIER|BCAST|REDUCE|GATHER|SCATTER)[A-Z_]* FABRICS OFI_PROVIDER SHM
        PLATFORM PIN_DOMAIN PIN_ORDER PIN_CELL PIN_PROCESSOR_LIST LIBRARY_KIND TUNING TUNING_BIN
        TUNING_MODE""",
    "MPICH_": "OFI_NIC_POLICY OFI_NIC_MAPPING OFI_USE_PROVIDER SMP_SINGLE_COPY_MODE",
    "MPIR_CVAR_": """[A-Z_]+_INT(RA|ER)_ALGORITHM [A-Z_]+_TREE_TYPE DEVICE_COLLECTIVES CH4_NETMOD
        OFI_USE_PROVIDER COLLECTIVE_FALLBACK [A-Z0-9_]*COLL_SELECTION_TUNING_JSON_FILE""",
    "CUDA_": "VISIBLE_DEVICES DEVICE_ORDER MODULE_LOADING VERSION HOME PATH",
    "UCX_": """TLS NET_DEVICES SHM_DEVICES RNDV_THRESH RNDV_SCHEME ZCOPY_THRESH LOG_LEVEL IB_PKEY
        IB_REG_METHODS CONFIG_DIR""",
    "UCC_": "TLS CLS CONFIG_FILE LOG_LEVEL [CT]L_[A-Z]+_TUNE",
    "FI_": """PROVIDER PROVIDER_PATH LOG_LEVEL MR_CACHE_MONITOR TCP_IFACE VERBS_IFACE
        CXI_RX_MATCH_MODE""",
    "GLOO_": "SOCKET_IFNAME DEVICE_TRANSPORT",
    "MALLOC_": "TRIM_THRESHOLD_ MMAP_THRESHOLD_ TOP_PAD_ CONF",
    "OMP_": "NUM_THREADS PROC_BIND PLACES SCHEDULE WAIT_POLICY",
    "": """HCOLL_MAIN_IB OFI_NCCL_PROTOCOL PSM3_NIC PSM3_DEVICES PSM2_DEVICES KERAS_BACKEND
        XLA_FLAGS TF_XLA_FLAGS TF_GPU_THREAD_MODE TF_GPU_ALLOCATOR TORCH_DISTRIBUTED_DEBUG
        LD_PRELOAD PYTORCH_CUDA_ALLOC_CONF OPAL_PREFIX PATH LD_LIBRARY_PATH PYTHONPATH""",
}
_KNOWN_NAME = re.compile(
    "|".join(f"{prefix}({'|'.join(names.split())})" for prefix, names in _KNOWN.items())
)
_SMALL_NUMBER_OR_SWITCH = re.compile(
    r"|-?\d{1,3}(\.\d{1,3})?([kmg]i?b?|[mun]?s)?|true|false|on|off|y|yes|n|no|auto|none|all|inf"
    r"|default|enable|disable",
    re.IGNORECASE | re.ASCII,
)
_ROUND_NUMBER = re.compile(r"\d{1,2}0+", re.ASCII)
_URL_WITH_LOGIN = re.compile(r"://[^/]*@")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(\S*)", re.ASCII)
# The flags of mpirun that take a name and a value, with the prefix of the name's variable.
_NAME_VALUE_FLAGS = {"env": "", "genv": ""} | dict.fromkeys(
    ("mca", "gmca", "omca", "pmixmca", "prtemca"), "OMPI_MCA_"
)
# The flags of mpirun whose one value is never a secret.
_SAFE_VALUE_FLAGS = ("bind-to", "map-by", "rank-by", "iface", "prefix", "tune", "wdir")


def is_known_setting(name: str) -> bool:
    return bool(_KNOWN_NAME.fullmatch(name))


def redact_value(name: str, value: str) -> str:
    """Return a variable's value if it is known to be a setting, or else a digest of it."""
    is_a_size = value.isdecimal() and len(value) < 20 and int(value).bit_count() <= 2
    if is_a_size or _ROUND_NUMBER.fullmatch(value) or _SMALL_NUMBER_OR_SWITCH.fullmatch(value):
        return value
    return value if is_known_setting(name) and not _URL_WITH_LOGIN.search(value) else _digest(value)


@cache
def _digest(value: str) -> str:
    """Return a hash that tells values apart, but is too short and slow to help in guessing one."""
    hashed = hashlib.pbkdf2_hmac("sha256", fsencode(value), b"allreduce-bench", 50_000)
    return f"hidden-{hashed[:3].hex()}"


def redact_message(message: str) -> str:
    """Return a message that quotes the user, with a digest for the value of each NAME=VALUE."""
    return _ASSIGNMENT.sub(lambda found: f"{found[1]}={redact_value(*found.groups())}", message)


def redact_command_line(words: Sequence[str]) -> str:
    """Return our own command line as it was typed, except for the values that may be secrets."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.partition("=")
        if previous in _REDACTORS:
            shown.append(_REDACTORS[previous](word))
        elif equals and flag in _REDACTORS:
            shown.append(f"{flag}={_REDACTORS[flag](value)}")
        else:
            shown.append(_digest(word) if _URL_WITH_LOGIN.search(word) else word)
    return shlex.join(shown)


def _redact_vary(text: str) -> str:
    """Redact the values in the argument of --vary, which has the form NAME=A,B."""
    name, _, values = text.partition("=")
    shown = (redact_value(name.strip(), value.strip()) for value in values.split(","))
    return f"{name}={','.join(shown)}"


def _redact_mpi_args(text: str) -> str:
    try:
        return shlex.join(_redact_mpirun_words(shlex.split(text)))
    except ValueError:  # its quotes are not balanced
        return _digest(text)


def _redact_mpirun_words(words: Sequence[str]) -> Iterator[str]:
    """Yield each of mpirun's arguments, with a digest for any value that may be a secret."""
    for before_last, last, word in zip(["", "", *words], ["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        names_a_variable = _flag_name(last) in ("x", *_NAME_VALUE_FLAGS)
        if _flag_name(before_last) in _NAME_VALUE_FLAGS and "=" not in last:
            yield redact_value(_NAME_VALUE_FLAGS[_flag_name(before_last)] + last, word)
        elif _flag_name(last) in _SAFE_VALUE_FLAGS or _flag_name(name) in _SAFE_VALUE_FLAGS:
            yield word
        elif names_a_variable or re.fullmatch(r"--?[A-Za-z][a-z-]*", name):
            yield f"{name}={redact_value(name, value)}" if equals else word
        else:
            yield redact_value("", word)


def _flag_name(word: str) -> str:
    """Return a flag without its dashes, or "" if the word is not a flag."""
    return word.lstrip("-") if word.startswith("-") else ""


_REDACTORS = {"--vary": _redact_vary, "--mpi-args": _redact_mpi_args}
