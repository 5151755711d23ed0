/* cuBLAS, cuDNN and their kin: each problem has one algorithm, which needs no workspace. */
#include "cuda.h"

typedef void *Unread;
enum { MATMUL_ANSWER_BYTES = 96, CONVOLUTION_ANSWER_BYTES = 48 };

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cudnnCreate)
CREATES(cusparseCreate)
CREATES(cusolverDnCreate)

int cublasLtMatmulAlgoGetHeuristic(Unread handle, Unread product, Unread a, Unread b, Unread c, Unread d,
                                   Unread preference, int wanted, void *answers, int *count) {
    memset(answers, 0, MATMUL_ANSWER_BYTES);
    *count = 1;
    return SUCCESS;
}

static int one_algorithm(Unread handle, Unread a, Unread b, Unread c, Unread d, int wanted, int *count, void *answers) {
    memset(answers, 0, CONVOLUTION_ANSWER_BYTES);
    *count = 1;
    return SUCCESS;
}
ALSO_NAMED(cudnnGetConvolutionForwardAlgorithm_v7, one_algorithm);
ALSO_NAMED(cudnnGetConvolutionBackwardDataAlgorithm_v7, one_algorithm);
ALSO_NAMED(cudnnGetConvolutionBackwardFilterAlgorithm_v7, one_algorithm);

/* With torch.backends.cudnn.benchmark. */
static int fastest_algorithm(Unread handle, Unread a, Unread a_data, Unread b, Unread b_data, Unread c, Unread d,
                             Unread d_data, int wanted, int *count, void *answers) {
    return one_algorithm(handle, a, b, c, d, wanted, count, answers);
}
ALSO_NAMED(cudnnFindConvolutionForwardAlgorithmEx, fastest_algorithm);
ALSO_NAMED(cudnnFindConvolutionBackwardDataAlgorithmEx, fastest_algorithm);
ALSO_NAMED(cudnnFindConvolutionBackwardFilterAlgorithmEx, fastest_algorithm);

#define NO_WORKSPACE(name, ...) int name(__VA_ARGS__, size_t *size) { *size = 0; return SUCCESS; }
#define FIVE_UNREAD Unread a, Unread b, Unread c, Unread d, Unread e
NO_WORKSPACE(cudnnGetConvolutionForwardWorkspaceSize, FIVE_UNREAD, int algorithm)
NO_WORKSPACE(cudnnGetConvolutionBackwardDataWorkspaceSize, FIVE_UNREAD, int algorithm)
NO_WORKSPACE(cudnnGetConvolutionBackwardFilterWorkspaceSize, FIVE_UNREAD, int algorithm)
NO_WORKSPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, FIVE_UNREAD)
NO_WORKSPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, FIVE_UNREAD, Unread f, Unread g, Unread h)
NO_WORKSPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, FIVE_UNREAD, Unread f, Unread g, Unread h, Unread i, Unread j)
NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize_v8, FIVE_UNREAD)
NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize, FIVE_UNREAD, Unread f, int algorithm, Unread loss)

int cufftXtMakePlanMany(int plan, int rank, FIVE_UNREAD, Unread f, Unread g, Unread h, Unread i, Unread j, size_t *size) {
    *size = 0;
    return SUCCESS;
}
