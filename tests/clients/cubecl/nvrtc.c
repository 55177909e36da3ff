/* A stand-in for libnvrtc. Every program compiles, to a module in which the simulated driver finds any kernel. */
#include <string.h>

static const char PTX[] = "// no code";

int nvrtcCreateProgram(void **program) { *program = (void *)PTX; return 0; }
int nvrtcCompileProgram(void *program) { return 0; }
int nvrtcGetPTXSize(void *program, size_t *size) { *size = sizeof PTX; return 0; }
int nvrtcGetPTX(void *program, char *text) { strcpy(text, PTX); return 0; }
