#include "contenders.h"

const place *const on_gpu = NULL;
