// What a profiler does to see NVTX ranges. This one prints them.
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int Push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  return printf("push %s %s\n", (const char*)domain, range->message.ascii);
}

static int Pop(nvtxDomainHandle_t domain) { return printf("pop %s\n", (const char*)domain); }

static nvtxDomainHandle_t CreateDomain(const char* name) { return (nvtxDomainHandle_t)name; }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table = NULL;
  unsigned int size = 0;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) return 0;
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)CreateDomain;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)Push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)Pop;
  return 1;
}
