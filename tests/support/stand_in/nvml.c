/* libnvidia-ml, under the real nvidia-ml-py. A handle is a GPU's number plus one. */
#include <nvml.h>
#include <stdio.h>

#include "stand_in.h"

enum { LINKS = 18 };
static int users;

static int number_of(nvmlDevice_t gpu) { return (int)(size_t)gpu - 1; }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return users++, NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown(void) { return users-- ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED; }

const char *nvmlErrorString(nvmlReturn_t error) { return "the stand-in refuses"; }

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *address, nvmlDevice_t *gpu) {
    unsigned bus;
    if (!users) return NVML_ERROR_UNINITIALIZED;
    if (sscanf(address, "%*x:%x:00.0", &bus) != 1 || bus % 16 != 10) return NVML_ERROR_NOT_FOUND;
    *gpu = (nvmlDevice_t)(size_t)(bus / 16 + 1);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t gpu, unsigned *lanes) {
    *lanes = listed("STAND_IN_PCIE_LANES", "16", number_of(gpu));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *percent) {
    percent->gpu = percent->memory = listed("STAND_IN_BUSY_PERCENT", "0", number_of(gpu));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t gpu, unsigned link, nvmlEnableState_t *state) {
    long active = listed("STAND_IN_NVLINKS", "18", number_of(gpu));
    if (link >= LINKS) return NVML_ERROR_INVALID_ARGUMENT;
    if (!active) return NVML_ERROR_NOT_SUPPORTED;
    *state = link < active ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t gpu, unsigned link, nvmlIntNvLinkDeviceType_t *type) {
    *type = NVML_NVLINK_DEVICE_TYPE_SWITCH;
    return NVML_SUCCESS;
}
