// Compiled once for each instruction set. The table is the only symbol with external linkage.
#include "adam.h"
#include "probes.h"
#include "spectrum.h"
#include "transform.h"
#include "update.h"

namespace lrsfn {

const Kernels LRSFN_TABLE = {fill_probes, row_peaks, gram, transform, project,
                             update,      adam,      whiten, eigh, spectrum};

}  // namespace lrsfn
